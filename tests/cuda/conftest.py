import pytest

from tests.cuda.forcing import needs_hopper
from warpnet.backends import get_backend


@pytest.fixture(autouse=True)
def _skip_hopper_kernels_elsewhere(request):
    kernel = getattr(request.node, "callspec", None) and request.node.callspec.params.get("kernel")
    if kernel and needs_hopper(kernel) and get_backend("cuda").kernel_set != "hopper":
        pytest.skip("needs a Hopper GPU")
