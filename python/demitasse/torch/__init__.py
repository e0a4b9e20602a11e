"""demitasse's operators on PyTorch's CPU tensors, with gradients."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "demitasse.torch needs PyTorch; install it with `pip install 'demitasse[torch]'`",
        name="torch",
    )
