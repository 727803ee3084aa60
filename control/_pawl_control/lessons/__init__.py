"""Lessons: feedback that prompts carry until the weights have learned it."""

from _pawl_control.lessons.details import details_of, has_free_words
from _pawl_control.lessons.retrieval import LessonRetriever
from _pawl_control.lessons.rules import WriteLesson, describe_lessons, find_lesson, note_feedback, write_pending
