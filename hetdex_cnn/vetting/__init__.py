"""Looking at single candidates: cards, `check`, `explain`, and the vetting page."""
