"""Volunteers' votes, the team's verdicts, and the rules that make training labels of them."""
