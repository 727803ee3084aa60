"""Finds environments, and loads their tasks."""

from pawl_environments._tasks.cases import Cases, case_from, is_bare_prompt
from pawl_environments._tasks.catalogue import load_task_set, named_task_sets, practice_copies, practised_task_sets
from pawl_environments._tasks.details import PersonalDetails
from pawl_environments._tasks.frozen import Freeze, NoCasesError, load_frozen_set
from pawl_environments._tasks.logged import (
    FROM_USERS,
    LOGGED,
    MARKED,
    REQUESTS,
    LikedRequests,
    LoggedRequests,
    LoggedTurn,
    Recordings,
    TurnLog,
)
from pawl_environments._tasks.task_set import TaskSet, make_task_set
from pawl_environments._tasks.written import (
    WRITTEN,
    Setting,
    WrittenTasks,
    load_written_set,
    may_call_freely,
    properties_of,
    required_of,
    solves,
)
