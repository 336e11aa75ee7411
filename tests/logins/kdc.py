"""A real MIT KDC on loopback, and its clients' first messages."""

import ctypes
import os
import signal
import socket
import subprocess
from pathlib import Path

from brokers import HOST, Server, free_ports

REALM = "GEMINGA.TEST"
AES256 = "aes256-cts-hmac-sha1-96"


class Kdc(Server):
    kind = "kdc"
    restart_signal = signal.SIGKILL

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        (self.port,) = free_ports(1)
        self.config = directory / "krb5.conf"
        self.config.write_text(f"""
[libdefaults]
default_realm = {REALM}
dns_lookup_kdc = false
dns_lookup_realm = false
dns_canonicalize_hostname = false
qualify_shortname = ""
rdns = false
udp_preference_limit = 1
[realms]
{REALM} = {{
  kdc = {HOST}:{self.port}
  kdc_listen = {HOST}:{self.port}
  kdc_tcp_listen = {HOST}:{self.port}
  database_name = {directory}/database
  key_stash_file = {directory}/stash
}}
[logging]
kdc = STDERR
""")
        # Every Kerberos program and library in the tests reads these, and none reads the machine's.
        os.environ.update(
            KRB5_CONFIG=str(self.config),
            KRB5_KDC_PROFILE=str(self.config),
            KRB5CCNAME=f"FILE:{directory}/cache",
            PATH=f"{os.environ['PATH']}:/usr/sbin",
        )
        self.run("kdb5_util", "create", "-s", "-P", "master")

    def command(self) -> list[str]:
        return ["krb5kdc", "-n"]

    def serves(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    def run(self, *command: str | Path) -> None:
        subprocess.run(command, cwd=self.directory, check=True, capture_output=True)

    def keytab(self, name: str) -> Path:
        return self.directory / f"{name.replace('/', '-')}.keytab"

    def add(self, principal: str, keytab: str = "", life: str = "1h", cipher: str = AES256) -> None:
        self.run("kadmin.local", "addprinc", "-randkey", "-maxlife", life, principal)
        self.rekey(principal, keytab or principal, cipher)

    def rekey(self, principal: str, keytab: str, cipher: str = AES256) -> None:
        """Gives the principal a new key, and adds the key to the keytab."""
        self.run("kadmin.local", "ktadd", "-k", self.keytab(keytab), "-e", cipher, principal)

    def kinit(self, principal: str) -> None:
        self.run("kinit", "-k", "-t", self.keytab(principal), principal)


class Buffer(ctypes.Structure):
    _fields_ = (("length", ctypes.c_size_t), ("value", ctypes.c_void_p))


def first_message(service: str) -> bytes:
    """Has MIT's library make a ticket and an authenticator for the last principal of `kinit`."""
    library = ctypes.CDLL("libgssapi_krb5.so.2")
    text = ctypes.create_string_buffer(f"{service}/localhost@{REALM}".encode())
    given, token = Buffer(len(text.value), ctypes.addressof(text)), Buffer()
    minor = ctypes.byref(ctypes.c_uint32())
    name, context = ctypes.c_void_p(), ctypes.c_void_p()
    assert library.gss_import_name(minor, ctypes.byref(given), None, ctypes.byref(name)) == 0
    inputs = (None, ctypes.byref(context), name, None, 0, 0, None, None)
    assert library.gss_init_sec_context(minor, *inputs, None, ctypes.byref(token), None, None) == 0
    return ctypes.string_at(token.value, token.length)
