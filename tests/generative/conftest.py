import pytest

jax = pytest.importorskip("jax")


@pytest.fixture(autouse=True, scope="module")
def _jax_default_precision():
    """Undo the double precision that PyTensor's JAX backend turns on for the whole process."""
    with jax.enable_x64(False):
        yield
