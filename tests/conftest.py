import pytest

from support.front_ends import all_backends

BACKENDS = all_backends()


def _fixture(keep):
    @pytest.fixture(params=[backend for backend in BACKENDS if keep(backend)], ids=repr)
    def chosen(request):
        return request.param

    return chosen


backend = _fixture(lambda backend: True)
array_backend = _fixture(lambda backend: not backend.is_torch)
torch_backend = _fixture(lambda backend: backend.is_torch)
cuda_backend = _fixture(lambda backend: backend.is_cuda and not backend.is_torch)
