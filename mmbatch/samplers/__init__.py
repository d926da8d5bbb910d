"""The three samplers, their base class ``BatchPlan``, and the partners of Mosaic and MixUp."""
