import pytest

from normkit import aclnn


@pytest.fixture(scope="session")
def cann_like_toolkit(tmp_path_factory):
    """A toolkit that the build takes for the real one, and so drives as it would CANN. It is the stand-in."""
    toolkit = tmp_path_factory.mktemp("cann")
    (toolkit / "lib64/cmake").mkdir(parents=True)
    (toolkit / "lib64/cmake/asc-config.cmake").write_text(
        f'include("{aclnn.TOOLKIT}/lib64/cmake/ASCConfig.cmake")\n'
    )
    return toolkit
