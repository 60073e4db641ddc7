"""Import this before Luxonis's packages, so that they stay off the network."""

import os
import socket
import sys
from unittest import mock

# On import modelconverter would read the keyring, look for updates and send telemetry.
os.environ.update(
    LUXONIS_TELEMETRY_ENABLED="false",
    NO_ALBUMENTATIONS_UPDATE="1",
    ORT_DISABLE_TELEMETRY="1",
    DEPTHAI_TELEMETRY="0",
    DEPTHAI_DISABLE_STARTUP_NOTIFICATIONS="1",
    DEPTHAI_DISABLE_CRASHDUMP_COLLECTION="1",
    PYTHON_KEYRING_BACKEND="keyring.backends.null.Keyring",
)
for name in ("hubai_sdk", "hubai_sdk.errors", "hubai_sdk.utils", "hubai_sdk.utils.environ"):
    sys.modules[name] = mock.MagicMock()
socket.socket.connect = socket.getaddrinfo = mock.Mock(side_effect=OSError("no network in tests"))
