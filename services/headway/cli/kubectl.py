"""The cluster, through the user's own kubectl, with its contexts and its ways to log in."""

import json
import shutil
import subprocess
from dataclasses import dataclass

from headway.errors import BadInputError, RunFailedError
from headway_operator.names import GROUP, Json

RUNS = f"trainingruns.{GROUP}"
APPLY = ("apply", "--server-side", "--force-conflicts", "--field-manager=headway", "--filename=-")


class KubectlError(RunFailedError):
    """kubectl's own message."""


@dataclass(frozen=True)
class Kubectl:
    namespace: str | None = None
    context: str | None = None

    def command(self, *arguments: str) -> list[str]:
        if not shutil.which("kubectl"):
            raise BadInputError("this command needs kubectl, which is not on the PATH")
        options = {"namespace": self.namespace, "context": self.context}
        return ["kubectl", *(f"--{name}={value}" for name, value in options.items() if value), *arguments]

    def log_in(self) -> None:
        """With the terminal, on which a login plug-in may have something to ask."""
        if subprocess.run(self.command("get", "--raw=/api"), stdout=subprocess.DEVNULL).returncode:
            raise RunFailedError("kubectl cannot reach the cluster")

    def run(self, *arguments: str, body: Json | None = None) -> str:
        text = json.dumps(body) if body else ""
        done = subprocess.run(self.command(*arguments), input=text, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise KubectlError(done.stderr.strip().removeprefix("error: "))
        return done.stdout

    def get(self, resource: str, name: str) -> Json | None:
        found = self.run("get", "--output=json", "--ignore-not-found", resource, "--", name)
        return json.loads(found) if found else None

    def select(self, resource: str, labels: dict[str, str]) -> list[Json]:
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        return list(json.loads(self.run("get", "--output=json", resource, f"--selector={selector}"))["items"])

    def apply(self, body: Json, *options: str) -> Json:
        return dict(json.loads(self.run(*APPLY, "--output=json", *options, body=body)))
