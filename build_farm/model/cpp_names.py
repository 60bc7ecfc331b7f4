"""Takes apart the names of C++ functions, as a demangler or a declaration spells them."""

from collections.abc import Iterator

_OPENING, _CLOSING = "(<[{", ")>]}"


def _outside_brackets(text: str) -> Iterator[tuple[int, str]]:
    """Yield each character that is in no brackets, and the outermost brackets themselves, with its index."""
    stack: list[str] = []
    for at, character in enumerate(text):
        if character in ")]}":
            # In `(N < 2)`, the `<` was an operator.
            while stack and stack.pop() == "<":
                pass
        elif character == ">" and stack[-1:] == ["<"]:
            stack.pop()
        if not stack:
            yield at, character
        if character in _OPENING:
            stack.append(character)


def split_list(text: str) -> list[str]:
    """Split a list of parameters or template arguments at its own commas."""
    commas = [at for at, character in _outside_brackets(text) if character == ","]
    items = [text[start + 1 : stop].strip() for start, stop in zip([-1, *commas], [*commas, len(text)], strict=True)]
    return [] if items in ([""], ["void"]) else items


def split_function(text: str) -> tuple[str, list[str] | None]:
    """Split `void f<int>(int*, int)` into `f<int>` and its parameters, which are None if it has no list of them."""
    text = text.strip().removeprefix("void ")
    openings = [at for at, character in _outside_brackets(text) if character == "("]
    if not (openings and text.endswith(")")):
        return text, None
    return text[: openings[-1]], split_list(text[openings[-1] + 1 : -1])


def without_template_arguments(name: str) -> str:
    return "".join(character for _, character in _outside_brackets(name) if character not in _OPENING + _CLOSING)


def is_named(demangled: str, given: str) -> bool:
    """Whether `given` names this function. It may leave out the parameters, and then the template arguments too."""
    (name, parameters), (given_name, given_parameters) = (
        split_function(text.replace("(anonymous namespace)::", "")) for text in (demangled, given)
    )
    if given_parameters is not None and _squeezed(",".join(given_parameters)) != _squeezed(",".join(parameters or ())):
        return False
    return _squeezed(given_name) in (_squeezed(name), without_template_arguments(name))


def _squeezed(text: str) -> str:
    return "".join(text.split())
