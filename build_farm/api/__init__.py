"""One function for each thing that a user does. Whatever a command does, a Python caller can do here."""

from build_farm._lazy import TYPE_CHECKING, lazy_attributes

if TYPE_CHECKING:
    from build_farm.api.building import build, plan
    from build_farm.api.checking import preflight
    from build_farm.api.inspecting import export, show, verify
    from build_farm.api.keeping import gc, rollback, tag, tags, untag
    from build_farm.api.recording import record
    from build_farm.api.serving import environment
    from build_farm.api.shipping import bundle, fetch, keygen, push, sign
else:
    __getattr__ = lazy_attributes(
        globals(),
        {
            "build_farm.api.building": ("build", "plan"),
            "build_farm.api.checking": ("preflight",),
            "build_farm.api.inspecting": ("export", "show", "verify"),
            "build_farm.api.keeping": ("gc", "rollback", "tag", "tags", "untag"),
            "build_farm.api.recording": ("record",),
            "build_farm.api.serving": ("environment",),
            "build_farm.api.shipping": ("bundle", "fetch", "keygen", "push", "sign"),
        },
    )

__all__ = [
    "build",
    "bundle",
    "environment",
    "export",
    "fetch",
    "gc",
    "keygen",
    "plan",
    "preflight",
    "push",
    "record",
    "rollback",
    "show",
    "sign",
    "tag",
    "tags",
    "untag",
    "verify",
]
