"""The CURVE keys and the addresses with which a robot's computer connects to a host's services."""

import base64
import binascii
import functools
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

import msgspec
import zmq
from msgspec import Meta, Struct
from zmq.utils import z85

from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import Name
from etude_core.storage.atomic_io import read_json, write_json

if TYPE_CHECKING:
    from zmq.auth.thread import ThreadAuthenticator

FORMAT_VERSION = 1
DEFAULT_PORT = 7410
HostService = Literal["depot", "policy", "reward", "learner"]
HOST_SERVICES: tuple[HostService, ...] = ("depot", "policy", "reward", "learner")  # on consecutive ports
KEY_BYTES = 32

CurveKey = Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]


def derive_public_key(secret_key: bytes) -> bytes:
    """Return the 32-byte CURVE public key of `secret_key`."""
    return bytes(z85.decode(zmq.curve_public(z85.encode(secret_key))))


class HostAddress(Struct, frozen=True):
    """Where a host's services listen."""

    host: str
    port: int  # the first of the consecutive ports of `HOST_SERVICES`

    def get_url(self, service: HostService) -> str:
        """Return the ZeroMQ TCP endpoint of `service`."""
        return f"tcp://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port + HOST_SERVICES.index(service)}"


class HostKeys(Struct, frozen=True):
    """The host's secret key, and the secret key that all its robots share."""

    host_secret_key: CurveKey = msgspec.field(name="own")
    robot_secret_key: CurveKey = msgspec.field(name="robots")

    @classmethod
    def load_or_create(cls, root: Path) -> Self:
        """Load the keys of the workspace at `root`, generating them on first use."""
        if not (path := root / "host-keys.json").exists():
            write_json(
                path, cls(secrets.token_bytes(KEY_BYTES), secrets.token_bytes(KEY_BYTES)), FORMAT_VERSION, private=True
            )
        return read_json(path, cls, FORMAT_VERSION)

    @property
    def pairing_code(self) -> str:
        """The host's public key and the robots' secret key, in base 32. It cannot be used to impersonate the host."""
        return (
            base64.b32encode(derive_public_key(self.host_secret_key) + self.robot_secret_key)
            .decode()
            .rstrip("=")
            .lower()
        )

    def enable_curve_server(self, socket: zmq.Socket[bytes]) -> None:
        """Encrypt the endpoints that `socket` binds from now on, and accept only the robots' key on them."""
        domain = derive_public_key(self.robot_secret_key).hex()
        _get_authenticator().configure_curve_callback(domain, self)
        socket.zap_domain = domain.encode()
        socket.curve_secretkey = self.host_secret_key
        socket.curve_server = True

    def callback(self, domain: str, key: bytes) -> bool:
        """Return whether the client's public `key` is authorized. ZeroMQ's authenticator calls this method by name."""
        return secrets.compare_digest(z85.decode(key), derive_public_key(self.robot_secret_key))


@functools.cache
def _get_authenticator() -> ThreadAuthenticator:
    from zmq.auth.thread import ThreadAuthenticator  # it loads asyncio, which only a host needs

    authenticator = ThreadAuthenticator(zmq.Context.instance())
    authenticator.start()
    return authenticator


class Pairing(Struct, frozen=True):
    """A robot workspace's credentials for one host."""

    host_address: HostAddress = msgspec.field(name="site")
    robot: Name  # identifies this robot to the host
    host_key: CurveKey
    secret: CurveKey

    @classmethod
    def from_code(cls, host_address: HostAddress, robot: str, code: str) -> Self:
        """Decode a `HostKeys.pairing_code`, ignoring whitespace and letter case."""
        try:
            keys = base64.b32decode("".join(code.split()) + "=", casefold=True)
        except binascii.Error, ValueError:
            keys = b""
        if len(keys) != 2 * KEY_BYTES:
            raise EtudeError("That is not a whole pairing code; copy the line that `etude serve` prints.")
        return cls(host_address, robot, keys[:KEY_BYTES], keys[KEY_BYTES:])

    @staticmethod
    def get_path(root: Path) -> Path:
        """Return the path of the pairing file of the workspace at `root`."""
        return root / "host.json"

    @classmethod
    def load(cls, root: Path) -> Self | None:
        """Return the pairing of the workspace at `root`, or None if it is not paired."""
        return read_json(cls.get_path(root), cls, FORMAT_VERSION) if cls.get_path(root).exists() else None

    def save(self, root: Path) -> None:
        """Write the pairing into the workspace at `root`, readable only by its owner."""
        write_json(self.get_path(root), self, FORMAT_VERSION, private=True)

    def enable_curve_client(self, socket: zmq.Socket[bytes]) -> None:
        """Configure `socket` to authenticate to the host. Call this before connecting."""
        socket.curve_serverkey = self.host_key
        socket.curve_secretkey = self.secret
        socket.curve_publickey = derive_public_key(self.secret)
