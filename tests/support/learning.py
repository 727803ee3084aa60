"""A learner in this process, on a test gateway's store."""

from _pawl_learner.daemon import Daemon
from _pawl_learner.training.distributed import DataParallel


def daemon(pawl):
    return Daemon(pawl.config, pawl.store, DataParallel(pawl.config))


def learn(pawl):
    (run,) = daemon(pawl).run_once()
    return run


def rated(pawl, rating="up", *args, **fields):
    reply = pawl.ask(*args, **fields)
    pawl.rate(reply.id, rating)
    return reply.id
