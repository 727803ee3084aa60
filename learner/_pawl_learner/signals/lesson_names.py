"""Has the model for names read new lessons. Until it has, they hide every word that might be a name."""

from _pawl_learner.model.names import NameFinder
from pawl_core._config import Config
from pawl_core._lesson_details import details_of, has_free_words
from pawl_core._store import Store


def screen_lessons(config: Config, store: Store, agent: str) -> None:
    finder = NameFinder(config.privacy.name_model)
    for lesson in store.lessons.of(agent) if config.privacy.filter else ():
        if lesson.screened or lesson.edited:
            continue
        source, text = store.interactions.get(lesson.interaction or ""), lesson.text or ""
        # A call that only picks from its tool's lists is not worth loading the model for.
        is_free = has_free_words(text, source)
        if not is_free or finder.has_model:
            names = finder.names_in(text) if is_free else set()
            store.lessons.note_details(lesson, details_of(text, source, names), screened=True)
