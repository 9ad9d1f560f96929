"""Images in messages, from the forms in which people write them to the one that Sapwood uses.

In that form a message's `content` is text, its `images` are a list, and the text has `<image>` where each stands.
"""

from base64 import b64decode
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from sapwood.records.images import Image, ImageError
from sapwood.records.task import Message

IMAGE_MARK = "<image>"
IMAGE_PARTS = ("image", "image_url", "input_image")
TEXT_PARTS = (None, "text", "input_text", "output_text")
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "data", "source", "value", "content")
"""Where `datasets`, verl, TRL, OpenAI, Anthropic and others keep an image, or what leads to it."""
_BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "_9j_", "R0lGOD", "UklGR")
"""Of PNG, JPEG (in both alphabets), GIF and WebP."""


def read_image(given: Any, folders: Sequence[Path] = ()) -> Image:
    """From a PIL image, bytes, a `data:` URL, a path, or an object that holds one. Nothing is ever fetched.

    A path is looked for in `folders`. Without any, it is refused: a server must not read files for its clients.
    """
    source = source_of(given)
    if isinstance(source, Image):
        return source
    if isinstance(source, bytes) or is_picture(source):
        return Image.of(source)
    if not isinstance(source, str | Path):
        raise ImageError(f"expected an image as a PIL image, bytes, a path or a data URL, but found {given!r:.60}.")
    if is_embedded(text := str(source).strip()):
        try:
            data = b64decode(text.rpartition(",")[2].replace("-", "+").replace("_", "/"))
        except ValueError:
            raise ImageError("an image's data is not valid base64.") from None
        return Image.of(data)
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    elif "://" in text:
        raise ImageError(f"no URL is fetched, so the image {text!r:.80} is not. Download it, and give that.")
    if not folders:
        raise ImageError("an image must be given here as its data, such as data:image/png;base64,...")
    return Image.of(_find(text, folders))


def source_of(given: Any) -> Any:
    """What a part or a cell holds as its image. It is None for TRL's bare part, whose image is in a column."""
    while isinstance(given, dict):
        given = next((given[key] for key in _SOURCE_KEYS if given.get(key) is not None), None)
    return given


def is_embedded(source: Any) -> bool:
    """Whether a source is an image itself, and not its address."""
    if isinstance(source, str):
        return source.startswith(("data:", *_BASE64_STARTS))
    return isinstance(source, bytes | Image) or is_picture(source)


def is_picture(value: Any) -> bool:
    """Whether it is a PIL image. This does not import Pillow."""
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def is_image_part(part: Any) -> bool:
    if isinstance(part, dict):
        return (
            part["type"] in IMAGE_PARTS if part.get("type") else any(part.get(key) is not None for key in IMAGE_PARTS)
        )
    return isinstance(part, Image) or is_picture(part)


def with_images(message: Message, folders: Sequence[Path] = ()) -> Message:
    """A message in Sapwood's form, from one whose content may be parts, or which may have `images` beside it."""
    content, images = message.get("content"), list(message.get("images") or ())
    if isinstance(content, list):
        message = message | {"content": "".join(map(_text_of, marked_parts(content, has_images_beside=bool(images))))}
        images += filter(is_image_part, content)
    return showing(message, [read_image(image, folders) for image in images]) if images else message


def marked_parts(parts: list[Any], has_images_beside: bool) -> list[Any]:
    """With a mark for each image part. Text before one must not spell a mark, or it would take that image's place."""
    last = 0 if has_images_beside else max((at for at, part in enumerate(parts) if is_image_part(part)), default=0)

    def marked(at: int, part: Any) -> Any:
        if is_image_part(part):
            return IMAGE_MARK
        if at < last and isinstance(part, dict) and isinstance(part.get("text"), str):
            return part | {"text": without_marks(part["text"])}
        return without_marks(part) if at < last and isinstance(part, str) else part

    return [marked(at, part) for at, part in enumerate(parts)]


def without_marks(text: str) -> str:
    return text.replace(IMAGE_MARK, "[image]")


def showing(message: Message, images: list[Any]) -> Message:
    """The message with these images. Those for which its text has no mark come before the text."""
    if message["role"] == "assistant":
        raise ImageError("an assistant's message cannot have an image, since the model writes only text.")
    content = message.get("content") or ""
    return message | {"content": IMAGE_MARK * (len(images) - content.count(IMAGE_MARK)) + content, "images": images}


def as_openai_parts(message: Message) -> Message:
    """The message as an OpenAI-compatible endpoint takes it."""
    if not message.get("images"):
        return message
    return _as_parts(message, lambda image: {"type": "image_url", "image_url": {"url": read_image(image).url}})


def as_trl_prompt(prompt: str | list[Message]) -> str | list[Message]:
    """The prompt as TRL's reward functions get it. If it has an image, the content of every message is parts."""
    if isinstance(prompt, str) or not any(message.get("images") for message in prompt):
        return prompt
    return [_as_parts(message, lambda image: {"type": "image", "image": image}) for message in prompt]


def _as_parts(message: Message, part_of: Callable[[Any], dict[str, Any]]) -> Message:
    images = message.get("images", ())
    first, *texts = message["content"].split(IMAGE_MARK, len(images))
    parts = [{"type": "text", "text": first}]
    for image, text in zip(images, texts):
        parts += [part_of(image), {"type": "text", "text": text}]
    rest = {key: value for key, value in message.items() if key != "images"}
    return rest | {"content": [part for part in parts if part.get("text") != ""]}


def _text_of(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) and part.get("type") in TEXT_PARTS else part
    if not isinstance(text, str):
        raise ImageError(f"a message's content may have only text and images, but it has {part!r:.60}.")
    return text


def _find(name: str, folders: Sequence[Path]) -> Path:
    try:
        for folder in folders:
            if (path := folder / Path(name).expanduser()).is_file():
                return path.absolute()
    except (OSError, ValueError, RuntimeError):  # No file could have that name.
        pass
    places = "" if name.startswith(("/", "~")) else f" in {' or '.join(str(one.absolute()) for one in folders)}"
    raise ImageError(f"there is no image file {name!r:.200}{places}.")
