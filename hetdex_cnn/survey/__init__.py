"""HETDEX's files: layout, detections, shots, votes, users' tables and the column writer."""
