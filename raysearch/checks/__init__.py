"""Whether devices compute correctly and at full speed: the cases, the verdicts and their files."""
