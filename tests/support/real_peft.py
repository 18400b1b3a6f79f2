"""The real `peft`, which only `make test-llama` installs."""

import warnings


def loaded_by_peft(base, folder):
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|Unexpected keyword|not match)")
        return peft.PeftModel.from_pretrained(base, folder).eval()
