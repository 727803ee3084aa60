"""Programs that use Pawl over HTTP."""
