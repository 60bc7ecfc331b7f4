"""One function for each thing that a user does. Whatever a command does, a Python caller can do here."""

from build_farm._lazy import TYPE_CHECKING, lazy_attributes

if TYPE_CHECKING:
    from build_farm.api.building import build, plan
    from build_farm.api.checking import preflight
    from build_farm.api.comparing import diff
    from build_farm.api.inspecting import export, show, show_variant, verify
    from build_farm.api.keeping import gc, rollback, tag, tags, untag
    from build_farm.api.recording import record
    from build_farm.api.reporting import report
    from build_farm.api.serving import environment
    from build_farm.api.shipping import bundle, fetch, keygen, push, sign
    from build_farm.api.starting import init, schema
else:
    __getattr__ = lazy_attributes(
        globals(),
        {
            "build_farm.api.building": ("build", "plan"),
            "build_farm.api.checking": ("preflight",),
            "build_farm.api.comparing": ("diff",),
            "build_farm.api.inspecting": ("export", "show", "show_variant", "verify"),
            "build_farm.api.keeping": ("gc", "rollback", "tag", "tags", "untag"),
            "build_farm.api.recording": ("record",),
            "build_farm.api.reporting": ("report",),
            "build_farm.api.serving": ("environment",),
            "build_farm.api.shipping": ("bundle", "fetch", "keygen", "push", "sign"),
            "build_farm.api.starting": ("init", "schema"),
        },
    )

__all__ = [
    "build",
    "bundle",
    "diff",
    "environment",
    "export",
    "fetch",
    "gc",
    "init",
    "keygen",
    "plan",
    "preflight",
    "push",
    "record",
    "report",
    "rollback",
    "schema",
    "show",
    "show_variant",
    "sign",
    "tag",
    "tags",
    "untag",
    "verify",
]
