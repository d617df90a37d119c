"""An allocator plug-in in which a role's weight is a strict priority. Roles of equal weight share by DRF.

PYTHONPATH=examples offerd master --allocator=priority_allocator:Priority --weights=prod=2,batch=1 --work_dir=DIR
"""

from offerd.allocator import Standing


class Priority:
    def key(self, standing: Standing) -> float:
        dominant_share = standing.share * standing.weight  # At most 1, so it only decides within one priority.
        return dominant_share - 1000 * standing.weight
