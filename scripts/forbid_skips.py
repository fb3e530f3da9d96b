"""A pytest plugin for CI that makes a skip a failure, so that no proof can drop out unseen.

Only test_gpu.py may skip, and the tests that tests/conftest.py names as removed from the installed PyTorch.
"""

import pytest


def _fail_if_skipped(report):
    needs_gpu = report.nodeid.partition("::")[0].endswith("test_gpu.py")
    is_removed = "removed_from_torch" in getattr(report, "keywords", ())
    if report.skipped and not (needs_gpu or is_removed):
        report.outcome = "failed"
        report.longrepr = f"Only tests that need a GPU or TorchScript may be skipped in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))
