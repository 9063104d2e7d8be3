"""The CustomResourceDefinition, from the models of the run file and the status."""

from headway.spec.cluster import QUANTITY_PATTERN
from headway.spec.models import Spec, TrainingRun
from headway.spec.schema import keys_of, section_in
from headway.spec.section import Section
from headway_operator.names import GROUP, KINDS, VERSION, Json
from headway_operator.status import Status

_COPIED = ("type", "enum", "format", "pattern", "minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems")
_COLUMNS = {
    "Phase": ("string", ".status.phase"),
    "Step": ("integer", ".status.step"),
    "Reward": ("number", ".status.reward"),
    "Staleness": ("number", ".status.staleness"),
    "Async ratio": ("number", ".status.asyncRatio"),
    "Age": ("date", ".metadata.creationTimestamp"),
}


def definition() -> Json:
    status = _block(Status)
    status["properties"]["conditions"] |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    schema = {
        "type": "object",
        "description": "A run of asynchronous reinforcement learning on a language model.",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": {"description": keys_of(TrainingRun)["spec"].description} | _block(Spec),
            "status": {"description": "What the operator has seen of the run."} | status,
        },
    } | _validations(TrainingRun)
    columns: list[Json] = [{"name": name, "type": kind, "jsonPath": path} for name, (kind, path) in _COLUMNS.items()]
    columns.append({"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1})
    scale = {
        "specReplicasPath": ".spec.rollout.replicas",
        "statusReplicasPath": ".status.rolloutReplicas",
        "labelSelectorPath": ".status.rolloutSelector",
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "additionalPrinterColumns": columns,
        "subresources": {"status": {}, "scale": scale},
        "schema": {"openAPIV3Schema": schema},
    }
    plural = KINDS["TrainingRun"][1]
    names = {"kind": "TrainingRun", "plural": plural, "singular": "trainingrun", "shortNames": ["trun"]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting the definition would delete every run, so `helm uninstall` leaves it.
        "metadata": {"name": f"{plural}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
    }


def _block(section: type[Section]) -> Json:
    given, properties = section.model_json_schema(), {}
    for key, field in keys_of(section).items():
        properties[key] = {"description": field.description} | _structural(given["properties"][key], section_in(field))
        if not field.is_required() and field.default is not None:
            properties[key]["default"] = _default(field.default)
    required = {"required": given["required"]} if "required" in given else {}
    return {"type": "object", **required, "properties": properties} | _validations(section)


def _default(value: object) -> object:
    """A block's default is written out, because the API server checks it against the rules before filling it in."""
    return value.model_dump(exclude_none=True) if isinstance(value, Section) else value


def _structural(given: Json, section: type[Section] | None) -> Json:
    """From JSON Schema to the part of OpenAPI 3.0 that the API server takes."""
    if "anyOf" in given:
        (given,) = (option for option in given["anyOf"] if option.get("type") != "null")
    if section and "$ref" in given:
        return _block(section)
    if given.get("pattern") == QUANTITY_PATTERN:  # With no type, because `int-or-string` would refuse `cpu: 0.5`.
        return {"x-kubernetes-preserve-unknown-fields": True, "pattern": QUANTITY_PATTERN}
    schema = {key: given[key] for key in _COPIED if key in given}
    for bound in ("minimum", "maximum"):
        if (exclusive := f"exclusive{bound.title()}") in given:
            schema |= {bound: given[exclusive], exclusive: True}
    if "items" in given:
        schema["items"] = _structural(given["items"], section)
    if (values := given.get("additionalProperties")) is True:
        schema["x-kubernetes-preserve-unknown-fields"] = True
    elif values:
        schema["additionalProperties"] = _structural(values, section)
    return schema


def _validations(section: type[Section]) -> Json:
    rules = [{"rule": rule, "message": message} for rule, message in section.rules.items()]
    for key in section.immutable:
        same = f"has(self.{key}) == has(oldSelf.{key}) && (!has(self.{key}) || self.{key} == oldSelf.{key})"
        message = "cannot change, because the run's checkpoints depend on it; start a run with another name"
        rules.append({"rule": same, "fieldPath": f".{key}", "message": message})
    return {"x-kubernetes-validations": rules} if rules else {}
