import pytest


@pytest.fixture(params=["interpret", pytest.param("triton", marks=pytest.mark.gpu)])
def way(request):
    """Each `implementation` of a user's kernel, which has no portable form to force."""
    return request.param
