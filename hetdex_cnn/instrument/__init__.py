"""VIRUS and the survey's pipeline on plain arrays: stamps, weights, extraction, the line fit and the search.

The recipe is that of release HDR2.1 (``fitradecsp.f`` in HETDEX/karlspipe). An *offset* is always a
fibre's position less the source's: (east, north) in arcsec on the last axis, NaN where there is no fibre.
"""
