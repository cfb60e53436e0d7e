"""All the calls about runs."""

from tsbridge.api.control import Control
from tsbridge.api.inspecting import Inspecting
from tsbridge.api.submitting import Submitting


class Runs(Submitting, Control, Inspecting):
    pass
