"""A learner in this process, on a test gateway's store."""

from _pawl_learner import Daemon, DataParallel


def daemon(pawl):
    return Daemon(pawl.config, pawl.store, DataParallel(pawl.config))


def learn(pawl):
    (run,) = daemon(pawl).run_once()
    return run


def rated(pawl, rating="up", *args, **fields):
    reply = pawl.ask(*args, **fields)
    pawl.rate(reply.id, rating)
    return reply.id
