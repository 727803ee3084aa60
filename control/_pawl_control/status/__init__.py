"""Answers to an operator's questions: is it learning, why not, and what should be rated next."""

from _pawl_control.status.engines import engines_are_loading
from _pawl_control.status.learner import learner_state, outcome_of, unlearned_feedback
from _pawl_control.status.model import is_only_hosted, model_state, require_local_model
from _pawl_control.status.overview import agent_status
from _pawl_control.status.review import review_queue
from _pawl_control.status.versions import rater_report, version_overview, without_probe
