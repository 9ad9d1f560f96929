"""Turning what tools and environments return into text of bounded length, and images."""

from base64 import b64decode
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from sapwood.records import Message
from sapwood.records.image_parts import IMAGE_MARK, is_picture, read_image, showing, without_marks
from sapwood.records.images import Image
from sapwood.sandbox import Result


@dataclass(frozen=True)
class ToolOutput:
    """What the model is shown, and the flaws for which `credit: trace` masks a turn."""

    text: str
    failed: bool = False
    blank: bool = False
    truncated: bool = False
    images: tuple[Image, ...] = ()
    """`text` has a mark where each stands."""

    @property
    def clean(self) -> bool:
        return not (self.failed or self.blank or self.truncated)

    def message(self, role: str, **fields: str) -> Message:
        message = {"role": role, **fields, "content": self.text}
        return showing(message, list(self.images)) if self.images else message


def output_of(value: Any, limit: int, failed: bool = False) -> ToolOutput:
    """`value` may be an image, or lists and mappings that have images beside their other values."""
    if not _has_image(value):
        return _text_output(value, limit, failed)
    names, values = zip(*_flattened(value))
    # Each text is cut by itself, so that no image is lost with the middle of a long result.
    share = max(limit // max(sum(not _is_image(part) for part in values), 1), 2)
    texts = [None if _is_image(part) else _text_output(part, share, False) for part in values]
    lines = [name + (without_marks(text.text) if text else IMAGE_MARK) for name, text in zip(names, texts)]
    images = tuple(map(read_image, filter(_is_image, values)))
    return ToolOutput("\n".join(lines), failed, False, any(text.truncated for text in texts if text), images)


def output_of_mcp(result: Any, limit: int) -> ToolOutput:
    """An MCP server's `CallToolResult`."""
    parts = [_mcp_part(block) for block in result.content]
    if all(isinstance(part, str) for part in parts):
        return output_of("\n".join(map(str, parts)) or result.structured_content, limit, bool(result.is_error))
    return output_of(parts, limit, bool(result.is_error))


def _is_image(value: Any) -> bool:
    return isinstance(value, Image) or (not isinstance(value, str | int | float) and is_picture(value))


def _has_image(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_image, value.values() if isinstance(value, dict) else value))
    return _is_image(value)


def _flattened(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The images in `value` and the largest parts that have none, each with the keys that lead to it."""
    if _is_image(value) or not _has_image(value):
        yield name, value
    elif isinstance(value, dict):
        for key, part in value.items():
            yield from _flattened(part, f"{name}{key}: ")
    else:
        for part in value:
            yield from _flattened(part, name)


def _text_output(value: Any, limit: int, failed: bool) -> ToolOutput:
    """A command is judged by its own output and exit code, and not by the text that reports them."""
    status, truncated = "", False
    if isinstance(value, Result):
        failed, truncated = value.exit_code != 0, value.truncated
        status = f"[exit code {value.exit_code}]" if failed else ""
        value = "\n".join(stream.removesuffix("\n") for stream in (value.stdout, value.stderr) if stream)
    elif not isinstance(value, str):
        value = "" if value is None else to_json(value, fallback=str, inf_nan_mode="strings").decode()
    text = value.encode(errors="replace").decode()  # Half a surrogate pair cannot be tokenised.
    if len(text) > limit:
        kept, truncated = limit // 2, True
        text = f"{text[:kept]}\n[TRUNCATED {len(text) - 2 * kept} characters]\n{text[-kept:]}"
    return ToolOutput("\n".join(filter(None, (text, status))), failed, not text.strip(), truncated)


def _mcp_part(block: Any) -> str | Image:
    if block.type == "image":
        return Image.of(b64decode(block.data))
    content = getattr(block, "resource", block)
    return content.text if hasattr(content, "text") else f"[{block.type}: {getattr(content, 'uri', content.mime_type)}]"
