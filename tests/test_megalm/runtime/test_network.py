"""Which interface gloo is told to use."""

from types import SimpleNamespace
from unittest import mock

import pytest

from megalm.runtime.launch import network


@pytest.mark.parametrize(
    ("source", "expected"), [("192.0.2.7", "eth1"), ("192.0.2.8", None), ("127.0.1.1", None)]
)
def test_the_interface_is_the_one_that_has_the_routes_source_address(source, expected):
    addresses = {"lo": ["127.0.1.1"], "down0": [], "eth0": ["198.51.100.1"], "eth1": ["::2", "192.0.2.7"]}
    interfaces = {name: [SimpleNamespace(address=x) for x in own] for name, own in addresses.items()}
    with mock.patch("socket.socket") as socket, mock.patch("psutil.net_if_addrs", return_value=interfaces):
        socket.return_value.__enter__.return_value.getsockname.return_value = (source, 0)
        assert network._interface_towards("master") == expected
