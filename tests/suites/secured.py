"""A second Geminga, with TLS and every kind of login, for the suites' security tests.

In the namespace secure/ns, `writer` may produce and `reader` may consume. The certificate `app` and the
user `ops` may do both. The tenant's admin is `owner`, and the super-user is `admin`.
"""

import os
import subprocess
from pathlib import Path

from brokers import Geminga, free_ports

PASSWORD = "correct horse"


class Secured(Geminga):
    def __init__(self, directory: Path, binary: Path) -> None:
        directory.mkdir()
        super().__init__(directory, binary)
        self.tls_port, self.kafka_tls_port, self.amqp_tls_port, self.https_port = free_ports(4)
        self.run(self.binary, "tokens", "create-secret-key", "--output=secret")
        (directory / "passwords").write_text(
            f"ops:{self.run('openssl', 'passwd', '-apr1', PASSWORD)}"
        )
        self.certify("ca", "-addext", "basicConstraints=critical,CA:TRUE")
        for name in ("localhost", "app"):
            self.certify(
                name,
                *("-CA", "ca.pem", "-CAkey", "ca.key"),
                *("-addext", "basicConstraints=CA:FALSE", "-addext", f"subjectAltName=DNS:{name}"),
            )

    def run(self, *command: str | Path, token: str = "") -> str:
        variables = os.environ | super().variables() | {"GEMINGA_TOKEN": token}
        done = subprocess.run(
            command, cwd=self.directory, env=variables, check=True, capture_output=True, text=True
        )
        return done.stdout.strip()

    def certify(self, name: str, *options: str) -> None:
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        self.run(
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-noenc",
            "-subj",
            f"/CN={name}",
            *files,
            *options,
        )

    def amqp_flags(self) -> list[str]:
        plain = super().amqp_flags()
        return [*plain, f"--amqp-tls-port={self.amqp_tls_port}"] if plain else []

    def command(self) -> list[str]:
        return [
            *super().command(),
            *("--tls-cert=localhost.pem", "--tls-key=localhost.key", "--tls-client-ca=ca.pem"),
            *(
                "--tls-port=off",
                f"--pulsar-tls-port={self.tls_port}",
                f"--kafka-tls-port={self.kafka_tls_port}",
                f"--https-port={self.https_port}",
            ),
            *("--auth-secret-key=secret", "--auth-password-file=passwords", "--super-users=admin"),
        ]

    def set_up(self) -> None:
        without_grants = ("nobody", "guest", "blue", "green", "watcher", "payer", "bystander")
        for role in ("admin", "owner", "writer", "reader", *without_grants):
            token = self.run(
                self.binary, "tokens", "create", "--secret-key=secret", f"--subject={role}"
            )
            (self.directory / f"{role}.token").write_text(token)
        both = "produce,consume"
        grants = {"writer": "produce", "reader": "consume", "app": both, "ops": both}
        for words in [
            "tenants create secure --admin-roles owner",
            "namespaces create secure/ns",
            *(
                f"namespaces grant secure/ns --role {role} --actions {may}"
                for role, may in grants.items()
            ),
        ]:
            self.run(self.binary, *words.split(), token="file:admin.token")

    def variables(self) -> dict[str, str]:
        return {
            "SECURE_URL": f"pulsar+ssl://localhost:{self.tls_port}",
            "SECURE_KAFKA": f"localhost:{self.kafka_tls_port}",
            "SECURE_KAFKA_PLAIN": f"localhost:{self.kafka_port}",
            "SECURE_AMQP": f"localhost:{self.amqp_port}",
            "SECURE_AMQPS": f"localhost:{self.amqp_tls_port}",
            "SECURE_ADMIN_URL": f"https://localhost:{self.https_port}",
            "SECURE_DIR": str(self.directory),
            "SECURE_PASSWORD": PASSWORD,
        }
