"""A test of a toolchain that this machine lacks is skipped, except in CI."""

import os

import pytest

from iris_cli import IrisError


def require(find):
    try:
        return find()
    except IrisError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
