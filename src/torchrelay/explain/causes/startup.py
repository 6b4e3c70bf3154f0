"""Rules for a pod that cannot start for lack of its image, a volume, a Secret or a ConfigMap."""

import re

from torchrelay.explain import diagnosis as kinds
from torchrelay.explain.diagnosis import Finding
from torchrelay.explain.facts import Facts, latest
from torchrelay.explain.pod_selection import blocked_container
from torchrelay.jobspec.arena import SYNC_CONTAINER
from torchrelay.model.job import MAIN_CONTAINER
from torchrelay.model.pod import PENDING, Pod
from torchrelay.model.safe_text import short_list

_SETTLING_SECONDS = 5
"""A job's files are uploaded after it, and a first mount often fails while the kubelet fills its caches."""
_SLOW_SECONDS = 60
_PULLS = re.compile(r"Image|Registry")
_MOUNTS = ("FailedMount", "FailedAttachVolume", "FailedMapVolume")
_SANDBOX = "FailedCreatePodSandBox"
_NEW_IMAGE = "start it again with the correct {flag}"
_LOG_IN = "start it again with an --image-pull-secret for that registry"
_PULL_PROBLEMS = (
    (r"(?i)unauthorized|denied|forbidden", "the registry refuses access", f"check its name, or {_LOG_IN}"),
    (r"no match for platform", "it is not built for the node's platform", _NEW_IMAGE),
    (r"(?i)not found|manifest unknown", "the registry does not have it", f"push it, or {_NEW_IMAGE}"),
    (r"InvalidImageName", "that is no image's name", _NEW_IMAGE),
    (r"ErrImageNeverPull", "it is not on the node", "start it again with another --image-pull-policy"),
    (r"(?i)toomanyrequests|too many requests", "the registry limits pulls", f"wait, or {_LOG_IN}"),
    (
        r"no such host|dial tcp|timeout|x509",
        "the node cannot reach the registry",
        "check the registry's name in {flag}, and that nodes may reach it",
    ),
    ("", "", f"{_NEW_IMAGE}; a private one needs --image-pull-secret"),
)
"""A pattern of the runtime's error, what it means, and what helps. The first that matches counts."""
_IMAGE_FLAGS = {MAIN_CONTAINER: "--image", SYNC_CONTAINER: "--sync-image"}
_SOURCES = {
    "secret": ("Secret", "secretName"),
    "configMap": ("ConfigMap", "name"),
    "persistentVolumeClaim": ("claim", "claimName"),
}


def blocked(facts: Facts) -> Finding | None:
    pod = facts.suspect
    finding = pod and (_create_error(facts, pod) or _stuck_creating(facts, pod))
    return finding._replace(pod=pod.name, node=pod.spec.node_name) if pod and finding else None


def unusable_claim(facts: Facts, message: str) -> Finding | None:
    """Explain a PersistentVolumeClaim that the scheduler's message complains of."""
    if missing := re.search(r'persistentvolumeclaim "([^"]+)" (not found|is being deleted)', message):
        cause = f"claim {missing[1]} {'does not exist' if missing[2] == 'not found' else missing[2]}"
        advice = "create it, or start the job again with another --data or --output"
        return Finding(kinds.VOLUME, cause, (), advice, facts.kubectl("get", "pvc"), subject=missing[1])
    sources = (each.get("persistentVolumeClaim") for each in facts.spec.get("volumes", ()))
    claims = [each["claimName"] for each in sources if each]
    which = f"claim {claims[0]}" if len(claims) == 1 else f"one of its claims ({short_list(claims)})"
    if re.search(r"unbound immediate PersistentVolumeClaims|persistent volumes to bind", message):
        cause, advice = f"{which} is not bound to a volume", "check its storage class and size"
    elif "Insufficient" in message:
        return None
    elif re.search(r"volume node affinity|PersistentVolume's node affinity|volume zone", message):
        cause, advice = f"{which} is out of reach of the nodes that it may use", "use nodes in its zone"
    else:
        return None
    return Finding(kinds.VOLUME, cause, (), advice, facts.kubectl("describe", "pvc", *claims), subject=which)


def _create_error(facts: Facts, pod: Pod) -> Finding | None:
    container = blocked_container(pod)
    if container is None or (waiting := container.state.waiting) is None:
        return None
    alike = sum(blocked_container(each) is not None for each in facts.pods)
    where = f"Pod {pod.name} on {pod.spec.node_name}" + (f", like {alike - 1} more" if alike > 1 else "")
    evidence = f"{where}: {waiting.reason}: {waiting.message}"
    if _PULLS.search(waiting.reason):
        return _pull_error(facts, container.name, f"{waiting.reason}: {waiting.message}", where)
    if finding := _missing_config(facts, waiting.message):
        return finding.with_evidence(evidence)
    cause = f"container {container.name} cannot be created: {waiting.message or waiting.reason}"
    advice = "correct the pod's template"
    return Finding(kinds.CONTAINER_ERROR, cause, (where,), advice, facts.kubectl("describe", "pod", pod.name))


def _pull_error(facts: Facts, container: str, message: str, where: str) -> Finding:
    image = facts.container_spec(container).get("image", "")
    # Between two tries an older kubelet says only that it backs off.
    failures = [each.message for each in facts.pod_events if each.message.startswith("Failed to pull")]
    message = failures[-1] if failures and "ErrImage" not in message else message
    bare = message.replace(image, "") if image else message
    problem, advice = next(each[1:] for each in _PULL_PROBLEMS if re.search(each[0], bare))
    secret = latest(facts.pod_events, "FailedToRetrieveImagePullSecret")
    return Finding(
        kinds.IMAGE_PULL,
        f"image {image} cannot be pulled{problem and f': {problem}'}",
        (f"{where}: {_innermost(message, image)}", secret.message if secret else ""),
        advice.format(flag=_IMAGE_FLAGS.get(container, f"image for container {container}")),
        subject=image,
    )


def _innermost(message: str, image: str) -> str:
    """Return the runtime's own error, without the prefixes that each layer above it adds."""
    return (message.rpartition(f'{image}": ')[2] if image else "") or message


def _stuck_creating(facts: Facts, pod: Pod) -> Finding | None:
    """Explain from its events a pod that is stuck in ContainerCreating, on its volumes or its network."""
    age = facts.seconds_since(pod.metadata.creation_timestamp)
    is_prepared = pod.status.pod_ip or any(each.has_started for each in pod.containers)
    if pod.phase != PENDING or not pod.spec.node_name or is_prepared or age < _SETTLING_SECONDS:
        return None
    event = latest(facts.pod_events, *_MOUNTS, _SANDBOX, "Pulling", "Pulled")
    describe = facts.kubectl("describe", "pod", pod.name)
    if event is None:
        return _slow_start(facts, describe) if "events" in facts.unread and age > _SLOW_SECONDS else None
    evidence = f"Pod {pod.name} on {pod.spec.node_name}: {event.message}"
    if event.reason == _SANDBOX:
        cause, advice = f"node {pod.spec.node_name} cannot set up its pod", "show this to the administrator"
        return Finding(kinds.CONTAINER_ERROR, cause, (evidence,), advice, describe)
    if event.reason not in _MOUNTS:
        return None
    for each in reversed(facts.pod_events):  # The kubelet follows a cause with a time-out that names none.
        if each.reason in _MOUNTS and (finding := _missing_config(facts, each.message)):
            return finding.with_evidence(f"Pod {pod.name} on {pod.spec.node_name}: {each.message}")
    volume = re.search(r'for volume "([^"]+)"', event.message)
    cause = f"{f'volume {volume[1]}' if volume else 'a volume'} cannot be mounted"
    advice = "fix the volume, or start the job again with another --data or --data-dir"
    return Finding(kinds.VOLUME, cause, (evidence,), advice, describe, subject=volume[1] if volume else "")


def _slow_start(facts: Facts, command: tuple[str, ...]) -> Finding:
    mounted = [
        f"{noun} {volume[field].get(key)}"
        for volume in facts.spec.get("volumes", ())
        for field, (noun, key) in _SOURCES.items()
        if field in volume and not volume["name"].startswith("torchrelay-agent")
    ]
    return Finding(
        kinds.UNKNOWN,
        "a pod is slow to start, most likely for a large image or for a volume that is missing",
        (f"It mounts {short_list(mounted, 5)}" if mounted else "",),
        "check that what it mounts exists, or have someone read its events",
        command,
    )


def _missing_config(facts: Facts, message: str) -> Finding | None:
    absent = re.search(r'\b(secret|configmap) "([^"]+)" not found', message)
    keyless = re.search(r"couldn't find key (\S+) in (Secret|ConfigMap) [^/]+/(\S+)", message)
    if absent:
        resource, name, problem = absent[1], absent[2], f"does not exist in namespace {facts.job.namespace}"
        words = ("create", resource, *["generic"] * (resource == "secret"), name, "--from-file=FILE")
    elif keyless:
        resource, name, problem = keyless[2].lower(), keyless[3], f"has no key {keyless[1]}"
        words = ("describe", resource, name)
    else:
        return None
    kind, noun = (
        (kinds.MISSING_SECRET, "Secret") if resource == "secret" else (kinds.MISSING_CONFIG_MAP, "ConfigMap")
    )
    own = {
        source.get("name") or source.get("secretName")
        for volume in facts.spec.get("volumes", ())
        if volume["name"] in ("torchrelay-agent", "torchrelay-code")
        for part in volume.get("projected", {}).get("sources", [volume])
        for source in (part.get("configMap", {}), part.get("secret", {}))
    }
    if name in own:
        advice = "it holds the job's own code: let the upload end, or delete the job and start it again"
        return Finding(kind, f"{noun} {name} {problem}", (), advice, subject=name)
    advice = f"{'create it' if absent else 'add the key'}, and the pods start by themselves"
    return Finding(kind, f"{noun} {name} {problem}", (), advice, facts.kubectl(*words), subject=name)
