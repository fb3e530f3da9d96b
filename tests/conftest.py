import pytest

from support.front_ends import all_backends

BACKENDS = all_backends()
collect_ignore = [] if "tensorflow" in map(repr, BACKENDS) else ["front_ends_tf"]


def pytest_collection_modifyitems(config, items):
    """Leave out the tests of functions that their front end does not offer."""
    kept, dropped = [], []
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        chosen = parameters.get("backend")
        (dropped if chosen in BACKENDS and not chosen.can_run(item.function, parameters) else kept).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def _fixture(keep):
    @pytest.fixture(params=[backend for backend in BACKENDS if keep(backend)], ids=repr)
    def chosen(request):
        return request.param

    return chosen


backend = _fixture(lambda backend: True)
array_backend = _fixture(lambda backend: backend.is_array)
torch_backend = _fixture(lambda backend: backend.is_torch)
cuda_backend = _fixture(lambda backend: backend.is_cuda and backend.is_array)
