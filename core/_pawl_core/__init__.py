"""What every process shares. Only light modules are exported here, so that `pawl --help` is quick."""

from _pawl_core.admin_key import local_key, local_key_path
from _pawl_core.errors import (
    ApiError,
    PawlError,
    StoreUnavailableError,
    describe_invalid,
    first_line,
    status_within_reply,
)
from _pawl_core.files import fsync, make_writable, remove_folder, rename_durably, state_folder
from _pawl_core.ids import ID_PATTERN, SIGNATURE_DIGITS, InteractionIds
from _pawl_core.images import (
    MAX_IMAGE_BYTES,
    MAX_IMAGE_PIXELS,
    MAX_PROMPT_IMAGES,
    ImageError,
    check_image,
    data_url,
    decode_image,
    image_bytes,
    image_digest,
    image_part,
    image_url_of,
    image_urls,
    with_image_urls,
    without_image_data,
)
from _pawl_core.interrupts import interrupt_on_sigterm
from _pawl_core.intervals import Z_95, wilson_interval
from _pawl_core.json import Json, JsonPath, json_digest, loads_exact, loads_shallow
from _pawl_core.lesson_prompt import last_user_text, quoted, with_lessons, without_lessons
from _pawl_core.logs import logged_interaction, requests_log, start_logging
from _pawl_core.malloc import restart_with_tuned_malloc
from _pawl_core.records import (
    BASE,
    CLIENT_TOOL_ERROR,
    COMPLETION_PREFIX,
    CONSOLE_USER,
    IMPORTED,
    NO_PLAYBOOK,
    PLAYGROUND_PREFIX,
    RESPONSE_PREFIX,
    TEACHER,
    THOUGHT_FIELD,
    Canary,
    Decision,
    Feedback,
    Interaction,
    Lesson,
    Playbook,
    PlaybookItem,
    Probe,
    ResponseItems,
    Run,
    Step,
    ToolResult,
    Version,
    VersionState,
    as_provider_sent,
    conversation_steps,
    logprob_distance,
    result_message,
    text_of,
    token_counts,
    tool_message,
    transcript,
    without_thought,
)
from _pawl_core.screenshots import latest_screenshots, screenshot_urls, screenshots_after_results
from _pawl_core.text_features import MAX_NGRAM_CHARACTERS, character_ngrams
from _pawl_core.words import UNSPACED, folded, mentions, plain_words, whole_words, words_and_punctuation, words_of
