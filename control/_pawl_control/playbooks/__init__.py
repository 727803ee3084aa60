"""Prompts that learn: playbooks of rules and examples, which are versions of their own. See `docs/playbooks.md`."""

from _pawl_control.playbooks.cases import Case, Reply, cases_of, new_ratings
from _pawl_control.playbooks.items import MAX_TEXT_CHARACTERS, FittedPlaybook, in_force, with_items
from _pawl_control.playbooks.overview import describe_playbook, describe_playbooks
from _pawl_control.playbooks.proposals import Edits, edits_for, rules_in
from _pawl_control.playbooks.release import (
    PromotePlaybook,
    RollBackPlaybook,
    is_playbook,
    publish_playbook,
    review_playbooks,
)
from _pawl_control.playbooks.scores import gate_playbook, helps, likeness
