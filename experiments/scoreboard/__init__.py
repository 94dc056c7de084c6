"""The scoreboard: every public function and command, timed beside its peers."""
