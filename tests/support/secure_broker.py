"""A real Kafka with TLS, every SASL mechanism that we speak, and access control."""

import asyncio
import base64
import json
import subprocess
import time
from pathlib import Path

from aiokafka import AIOKafkaClient
from aiokafka.protocol.admin import CreateAclsRequest

from tests.support.broker import Broker
from tests.support.programs import free_port, require

PASSWORD = "s3cret-of-the-tests"
# The codes of Kafka's protocol.
RESOURCES = {"topic": 2, "group": 3, "cluster": 4, "transactional-id": 5}
OPERATIONS = {"Read": 3, "Write": 4, "Create": 5, "Describe": 8, "DescribeConfigs": 10}
LITERAL, PREFIXED, ALLOW = 3, 4, 3


def make_certificate(folder: Path, name: str) -> tuple[Path, Path]:
    """A certificate for 127.0.0.1 that is its own authority, and its key."""
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = [require("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
    command += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


def bearer_token(user: str, seconds: float = 3600) -> str:
    """An unsigned JWT, which is what a broker with no identity provider validates."""
    parts = [{"alg": "none"}, {"sub": user, "iat": int(time.time()) - 7200, "exp": int(time.time() + seconds)}]
    return "".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts)


class SecureBroker(Broker):
    """`sasl_address` takes SASL over TLS, and `tls_address` a client certificate. `address` stays open, for the test.

    The user "admin" may do anything, by any mechanism. `users` may use PLAIN, and do only what `allow` lets them.
    """

    def __init__(self, directory: Path, users: list[str]) -> None:
        super().__init__(directory)
        self.sasl_address, self.tls_address = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
        self.ca, key = make_certificate(directory, "broker")
        self.client_cert, self.client_key = make_certificate(directory, "admin")
        keystore = directory / "keystore.pem"
        keystore.write_text(key.read_text() + self.ca.read_text())
        modules, listener = "org.apache.kafka.common.security", "listener.name.sasl_ssl"
        accounts = " ".join(f'user_{user}="{PASSWORD}"' for user in ["admin", *users])
        self.properties = {
            "listeners": f"PLAINTEXT://{self.address},SASL_SSL://{self.sasl_address},SSL://{self.tls_address}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": str(keystore),
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": str(self.client_cert),
            "listener.name.ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
            f"{listener}.plain.sasl.jaas.config": f"{modules}.plain.PlainLoginModule required {accounts};",
            f"{listener}.scram-sha-256.sasl.jaas.config": f"{modules}.scram.ScramLoginModule required;",
            f"{listener}.scram-sha-512.sasl.jaas.config": f"{modules}.scram.ScramLoginModule required;",
            f"{listener}.oauthbearer.sasl.jaas.config": (
                f'{modules}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
            ),
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:admin;User:CN=admin",
        }
        self.arguments = [f"--add-scram=SCRAM-SHA-{bits}=[name=admin,password={PASSWORD}]" for bits in (256, 512)]

    def allow(self, user: str, operations: list[str], resource: str, name: str) -> None:
        """A `name` that ends in * is a prefix."""

        async def create() -> None:
            client = AIOKafkaClient(bootstrap_servers=self.address)
            await client.bootstrap()
            try:
                pattern = (name[:-1], PREFIXED) if name.endswith("*") else (name, LITERAL)
                for operation in operations:
                    rule = (RESOURCES[resource], *pattern, f"User:{user}", "*", OPERATIONS[operation], ALLOW)
                    [(error, message)] = (await client.send(1, CreateAclsRequest(*rule))).creation_responses
                    assert not error, message
            finally:
                await client.close()

        asyncio.run(create())
