"""Turns images into tokens and pixels with the model's own processor, the same way for the engine and the learner."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from threading import Lock
from typing import Any, NamedTuple

import transformers
from cachetools import LRUCache
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from _pawl_core.errors import PawlError, first_line
from _pawl_core.images import ImageError, decode_image, image_digest
from _pawl_core.json import Json
from _pawl_core.modeling.checkpoint import loading
from _pawl_core.modeling.image_tokens import ImageLayout, PromptImage, image_spans

_LAYOUTS_KEPT = 4096


class VisionFamily(NamedTuple):
    processor: str
    # Whether an image's tokens have positions in two dimensions. See `grid_positions`.
    has_grid: bool = False
    # Whether they attend to the later tokens of their image too.
    attends_both_ways: bool = False


_QWEN = VisionFamily("Qwen2VLProcessor", has_grid=True)
# By `model_type`. Any other family may treat its images in a way that Pawl's passes leave out, so it is refused.
_FAMILIES = {
    # SmolVLM2's own processor lays images out as Idefics3's does, and needs a further package for video.
    **dict.fromkeys(["idefics3", "smolvlm"], VisionFamily("Idefics3Processor")),
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], _QWEN),
    "gemma3": VisionFamily("Gemma3Processor", attends_both_ways=True),
}


class OtherTokensError(PawlError):
    """A prompt's placeholders are not those that this processor makes of its images."""


class ImageProcessor:
    """It loads nothing until it meets an image. Its methods raise PawlError where the model or an image is unfit."""

    def __init__(self, config: Any, tokenizer: Any, settings: Json) -> None:
        self._config, self._tokenizer, self._settings = config, tokenizer, settings
        self.placeholder: int | None = getattr(config, "image_token_id", None)
        self._layouts = LRUCache[str, ImageLayout](_LAYOUTS_KEPT)
        self._lock = Lock()

    @property
    def family(self) -> VisionFamily:
        if not getattr(self._config, "vision_config", None):
            raise ImageError("engine.model is a text model, and sees no images", "images_not_supported")
        # A cap on its scores would keep Gemma from Pawl's attention, which alone knows where the images are.
        is_capped = getattr(self._config.get_text_config(), "attn_logit_softcapping", None)
        if (kind := self._config.model_type) not in _FAMILIES or is_capped:
            problem = f"Pawl cannot compute a {kind} model's images exactly; vLLM can serve them, and none is learned"
            raise ImageError(problem, "images_not_supported")
        return _FAMILIES[kind]

    def read(self, url: str, salt: str | None = None) -> PromptImage:
        """Images with different salts share no cache."""
        digest = image_digest((salt or "") + url)
        with self._lock:
            layout = self._layouts.get(digest)
        if layout is None:
            layout = self._layout_of(url)
            with self._lock:
                self._layouts[digest] = layout
        return PromptImage(url, digest, layout)

    def encode(self, text: str, urls: Sequence[str], salt: str | None = None) -> list[int]:
        """Tokenizes a rendered prompt, in which the chat template has left a mark for each image."""
        images = [self.read(url, salt) for url in urls]
        first, *rest = text.split(self._processor.image_token)
        if len(rest) != len(images):
            raise ImageError(f"the chat template shows {len(rest)} of {len(images)} images; put them in user messages")
        whole = first + "".join(image.layout.text + after for image, after in zip(images, rest, strict=True))
        return self.with_images(self._encode(whole), images)

    def with_images(self, tokens: list[int], images: Sequence[PromptImage]) -> list[int]:
        """Puts each image's own tokens in the place of its placeholders."""
        found = self._run_lengths(tokens)
        wanted = [length for image in images for length in self._run_lengths(self._encode(image.layout.text))]
        if found != wanted:
            raise OtherTokensError(f"the prompt has {sum(found)} tokens for its images, and they take {sum(wanted)}")
        own = chain.from_iterable(image.tokens for image in images)
        return [next(own) if token == self.placeholder else token for token in tokens]

    def with_placeholders(self, tokens: list[int]) -> list[int]:
        """The tokens as the model and the log know them."""
        return [token if token >= 0 else self.placeholder or 0 for token in tokens]

    def pixels(self, url: str) -> Json:
        """The arguments of the model's `get_image_features`."""
        return {name: value for name, value in self._process(url).items() if name.startswith(("pixel_", "image_grid"))}

    def check_settings(self) -> None:
        """Raises PawlError for a wrong setting, which would otherwise show only at the first image."""
        if self._settings and self._config.model_type in _FAMILIES:
            self._processor  # noqa: B018

    def forget(self) -> None:
        with self._lock:
            self._layouts.clear()

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids)

    def _run_lengths(self, tokens: list[int]) -> list[int]:
        return [len(span) for span in image_spans([-(token == self.placeholder) for token in tokens])]

    def _layout_of(self, url: str) -> ImageLayout:
        inputs, grid = self._process(url), None
        if self.family.has_grid:
            _, rows, columns = (inputs["image_grid_thw"][0] // self._processor.image_processor.merge_size).tolist()
            grid = rows, columns
        text = inputs["text_replacement_offsets"][0][0]["replacement"]
        return ImageLayout(text, self._encode(text).count(self.placeholder or 0), grid)

    def _process(self, url: str) -> Any:
        processor, image = self._processor, decode_image(url)
        try:
            return processor(
                images=[[image]],
                text=[processor.image_token],
                return_text_replacement_offsets=True,
                images_kwargs=self._settings | {"return_tensors": "pt"},
            )
        except ValueError as error:
            raise ImageError(f"the model's processor refused an image: {first_line(error)}") from error

    @cached_property
    def _processor(self) -> Any:
        name = self._tokenizer.name_or_path

        class WithoutVideo(getattr(transformers, self.family.processor)):  # type: ignore[misc]
            """Qwen's would load a processor for video, which needs torchvision."""

            def check_argument_for_proper_class(self, *_: object) -> None:
                pass

        with loading(name):
            pixels = AutoImageProcessor.from_pretrained(name, backend="pil")
            processor = WithoutVideo.from_pretrained(name, image_processor=pixels, video_processor=False)
        # A first call may change the tokenizer's padding, which fails while another thread uses it.
        processor.tokenizer("")
        # transformers would only warn of it.
        if unknown := sorted(self._settings.keys() - pixels.valid_kwargs.__annotations__.keys()):
            raise PawlError(f"engine.image_settings: the model's processor has no setting {unknown[0]!r}")
        return processor
