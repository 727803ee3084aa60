"""A learner in this process, on a test gateway's store."""

from pawl_learner._crew import Crew
from pawl_learner._daemon import Daemon


def daemon(pawl):
    return Daemon(pawl.config, pawl.store, Crew(pawl.config))


def learn(pawl):
    (run,) = daemon(pawl).run_once()
    return run


def rated(pawl, rating="up", *args, **fields):
    reply = pawl.ask(*args, **fields)
    pawl.rate(reply.id, rating)
    return reply.id
