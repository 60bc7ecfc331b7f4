"""One function for each thing that a user does. Whatever a command does, a Python caller can do here."""

from build_farm._lazy import TYPE_CHECKING, lazy_attributes

# Not lazy: each of the functions `build` and `init` must replace the module of the same name. Both modules are light.
from build_farm.api.build import build, plan, reproduce
from build_farm.api.init import init, schema

__all__ = [
    "build",
    "bundle",
    "check",
    "diff",
    "doctor",
    "environment",
    "export",
    "export_wheels",
    "fetch",
    "gc",
    "init",
    "keygen",
    "plan",
    "preflight",
    "push",
    "record",
    "report",
    "reproduce",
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

if TYPE_CHECKING:
    from build_farm.api.inspect import diff, export, report, show, show_variant, verify
    from build_farm.api.serve import check, doctor, environment, preflight, record
    from build_farm.api.store import bundle, export_wheels, fetch, gc, keygen, push, rollback, sign, tag, tags, untag
else:
    __getattr__ = lazy_attributes(
        globals(),
        {
            "build_farm.api.inspect": ("diff", "export", "report", "show", "show_variant", "verify"),
            "build_farm.api.serve": ("check", "doctor", "environment", "preflight", "record"),
            "build_farm.api.store": tuple(__all__),  # All the rest.
        },
    )
