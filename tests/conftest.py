import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from tests import networks, services
from tests.properties import QUICK_PROFILE

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("VOLPROC_DB", None)
# By default the idle threads of torch spin, which halves the speed of tests that run side by side.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
settings.load_profile(QUICK_PROFILE)

REQUIRED_IN_CI = ("mongo", "slurm", "cellpose", "old_sqlite")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    installed = networks.installed()

    def wanted(item):
        versions = {mark.kwargs.get("version") for mark in item.iter_markers("cellpose")}
        suits = installed is None or versions <= {None, installed}
        return suits and (config.getoption("--all") or not item.get_closest_marker("slow"))

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cellpose") and networks.installed() is None:
        pytest.skip("Cellpose is not installed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    needed = [name for name in REQUIRED_IN_CI if item.get_closest_marker(name)]
    if os.environ.get("CI") and report.skipped and needed and "VOLPROC_TEST_" not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"a {needed[0]} test may not be skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def data():
    """The folder of public test data."""
    path = Path(os.environ.get("VOLPROC_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not path.is_dir():
        pytest.skip("no public test data: set VOLPROC_TEST_DATA")
    return path


@pytest.fixture(scope="session")
def cellpose_weights():
    """Cellpose 3 weights for generated cells 18 voxels wide. Mark the test slow and cellpose(version=3)."""
    return networks.trained()


@pytest.fixture(scope="session")
def random_weights(tmp_path_factory):
    """Weights that the installed Cellpose loads, and that find nothing of use."""
    networks.untrained().save_model(path := tmp_path_factory.mktemp("cellpose") / "random")
    return path


@pytest.fixture
def uphill_weights(random_weights, monkeypatch):
    """Weights with which Cellpose finds separate bright balls about 30 voxels wide, in this process only."""
    monkeypatch.setattr(networks.network_class(), "forward", networks.uphill)
    return random_weights


@pytest.fixture(scope="session")
def mongod(tmp_path_factory):
    with services.Mongod(tmp_path_factory.mktemp("mongod")) as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("mongodb", marks=pytest.mark.mongo)])
def db(request):
    """Each kind of ledger in turn, as a value for `db=`."""
    return None if request.param == "sqlite" else request.getfixturevalue("mongod").url


@pytest.fixture
def slurm():
    """A running Slurm, as `scripts/test-slurm` starts it. Mark the test slurm."""
    if not (os.environ.get("SLURM_CONF") and shutil.which("sbatch")):
        pytest.skip("no Slurm for tests: start one with scripts/test-slurm")
