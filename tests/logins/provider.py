"""An OpenID Connect provider on loopback, with TLS, an RSA key and the client credentials grant."""

import base64
import json
import ssl
import subprocess
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

from brokers import HOST

AUDIENCE = "geminga"


def encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class Provider(ThreadingHTTPServer):
    """A client's id is its subject. An id that ends in `-brief` gets tokens for 4 seconds."""

    def __init__(self, directory: Path) -> None:
        super().__init__((HOST, 0), Handler)
        self.issuer = f"https://localhost:{self.server_port}"
        self.directory, self.ca, self.key = directory, directory / "ca.pem", directory / "own.key"
        request = ["req", "-x509", "-newkey", "rsa:2048", "-noenc"]
        self.openssl(*request, "-subj", "/CN=ca", "-keyout", "ca.key", "-out", self.ca)
        self.openssl(
            *request,
            *("-subj", "/CN=localhost", "-keyout", self.key, "-out", "own.pem"),
            *("-CA", self.ca, "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"),
            *("-addext", "subjectAltName=DNS:localhost"),
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(directory / "own.pem", self.key)
        self.socket = context.wrap_socket(
            self.socket, server_side=True, do_handshake_on_connect=False
        )
        modulus = self.openssl("rsa", "-in", self.key, "-noout", "-modulus").decode().split("=")[1]
        key = {"kty": "RSA", "kid": "one", "n": encode(bytes.fromhex(modulus)), "e": "AQAB"}
        self.documents = {
            "/keys": {"keys": [key]},
            "/.well-known/openid-configuration": {
                "issuer": self.issuer,
                "jwks_uri": f"{self.issuer}/keys",
                "token_endpoint": f"{self.issuer}/token",
            },
        }

    def openssl(self, *words: str | Path, given: bytes = b"") -> bytes:
        command = ["openssl", *map(str, words)]
        done = subprocess.run(
            command, cwd=self.directory, input=given, check=True, capture_output=True
        )
        return done.stdout

    def token(self, subject: str, seconds: int = 600, **claims: str) -> str:
        now = int(time.time())
        usual = {"iss": self.issuer, "aud": AUDIENCE, "sub": subject, "iat": now}
        parts = ({"alg": "RS256", "kid": "one"}, {**usual, "exp": now + seconds, **claims})
        signed = ".".join(encode(json.dumps(part).encode()) for part in parts)
        signature = self.openssl("dgst", "-sha256", "-sign", self.key, given=signed.encode())
        return f"{signed}.{encode(signature)}"


class Handler(BaseHTTPRequestHandler):
    server: Provider

    def do_GET(self) -> None:
        self.answer(self.server.documents[self.path])

    def do_POST(self) -> None:
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        basic = self.headers.get("Authorization", "").removeprefix("Basic ")
        client = base64.b64decode(basic).decode().split(":")[0] or form["client_id"][0]
        seconds = 4 if client.endswith("-brief") else 600
        token = self.server.token(client.removesuffix("-brief"), seconds)
        self.answer({"access_token": token, "token_type": "Bearer", "expires_in": seconds})

    def answer(self, document: object) -> None:
        body = json.dumps(document).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass
