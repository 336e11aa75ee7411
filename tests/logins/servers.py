"""Geminga and Kafka, each with every kind of login. `admin` is a super-user with a password."""

import json
import os
import subprocess
from pathlib import Path

from kdc import REALM, Kdc
from provider import AUDIENCE, Provider

from brokers import HOST, Geminga, Kafka, free_ports
from runner import ROOT, install_jars

TARGET = ROOT / "target" / "logins"
PASSWORD = "correct horse"
PRINCIPALS = ["app", "admin", "Owner/host", "writer", "reader", "nobody", "unmapped/host"]
RULES = f"RULE:[2:$1@$0](Owner@{REALM})s/@.*///L,RULE:[1:$1@$0](.*@{REALM})s/@.*//"


def kafka_jars() -> Path:
    """The broker's jars, which include its Java clients and kafka-configs.sh."""
    return install_jars(TARGET / "kafka", ROOT / "perf/peers/kafka/pom.xml")


class SecuredGeminga(Geminga):
    """`app` may produce and consume in shop/eu, which is the namespace of every role's record."""

    def __init__(self, directory: Path, binary: Path, kdc: Kdc, provider: Provider) -> None:
        super().__init__(directory, binary)
        self.bootstrap = f"localhost:{self.kafka_port}"
        (directory / "password").write_text(PASSWORD)
        self.flags = [
            *("--super-users=admin", "--initial-admin-password-file=password"),
            *(f"--oidc-issuer={provider.issuer}", f"--oidc-audience={AUDIENCE}"),
            *(f"--oidc-ca={provider.ca}", f"--kafka-advertise={self.bootstrap}"),
            *(f"--kerberos-keytab={kdc.keytab('service')}", f"--kerberos-rules={RULES}"),
        ]

    def command(self) -> list[str]:
        return [*super().command(), *self.flags]

    def run(self, words: str) -> str:
        login = {"GEMINGA_USER": "admin", "GEMINGA_PASSWORD": PASSWORD}
        return subprocess.run(
            [self.binary, *words.split()],
            cwd=self.directory,
            env=os.environ | self.variables() | login,
            check=True,
            stdout=subprocess.PIPE,
            text=True,
        ).stdout

    def set_up(self) -> None:
        self.run("tenants create shop --admin-roles owner")
        self.run("namespaces create shop/eu")
        self.run("users create app --namespace shop/eu --password-file password")
        for role in ("owner", "writer", "reader", "nobody"):
            self.run(f"users create {role} --namespace shop/eu --no-password")
        for role, may in {
            "app": "produce,consume",
            "writer": "produce",
            "reader": "consume",
        }.items():
            self.run(f"namespaces grant shop/eu --role {role} --actions {may}")

    def refusals(self) -> list[str]:
        lines = (self.directory / "data" / "audit.log").read_text().split("\n")[:-1]
        return [json.loads(line).get("reason", "") for line in lines]


class SecuredKafka(Kafka):
    """Has no authorizer, so every user may do anything."""

    def __init__(self, directory: Path, kdc: Kdc, provider: Provider) -> None:
        super().__init__(directory, kafka_jars())
        (port,) = free_ports(1)
        self.bootstrap = f"localhost:{port}"
        keys = directory / "keys.json"
        keys.write_text(json.dumps(provider.documents["/keys"]))
        self.java.insert(1, f"-Djava.security.krb5.conf={kdc.config}")
        self.java.insert(1, f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={keys.as_uri()}")
        own, security = "listener.name.sasl_plaintext", "org.apache.kafka.common.security"
        plain = f"PLAINTEXT://{HOST}:{self.kafka_port}"
        with self.config.open("a") as config:
            config.write(f"""
listeners={plain},CONTROLLER://{HOST}:{self.own_port},SASL_PLAINTEXT://{HOST}:{port}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT
advertised.listeners={plain},SASL_PLAINTEXT://{self.bootstrap}
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER,GSSAPI
sasl.kerberos.service.name=kafka
sasl.oauthbearer.jwks.endpoint.url={keys.as_uri()}
sasl.oauthbearer.expected.audience={AUDIENCE}
sasl.oauthbearer.expected.issuer={provider.issuer}
{own}.oauthbearer.sasl.server.callback.handler.class={security}.oauthbearer.OAuthBearerValidatorCallbackHandler
{own}.oauthbearer.sasl.jaas.config={security}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="kafka";
{own}.plain.sasl.jaas.config={security}.plain.PlainLoginModule required user_admin="{PASSWORD}" user_app="{PASSWORD}";
{own}.scram-sha-256.sasl.jaas.config={security}.scram.ScramLoginModule required;
{own}.scram-sha-512.sasl.jaas.config={security}.scram.ScramLoginModule required;
{own}.gssapi.sasl.jaas.config=com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true storeKey=true keyTab="{kdc.keytab("service")}" principal="kafka/localhost@{REALM}";
""")

    def set_up(self) -> None:
        for mechanism in ("SCRAM-SHA-256", "SCRAM-SHA-512"):
            tool = ["kafka.admin.ConfigCommand", f"--bootstrap-server={HOST}:{self.kafka_port}"]
            change = ["--alter", "--user=app", f"--add-config={mechanism}=[password={PASSWORD}]"]
            subprocess.run([*self.java, *tool, *change], check=True, capture_output=True)
