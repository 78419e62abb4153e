"""Shows where the time goes. Calls are noted as they happen, and timed again op by op once the block has ended."""

from warpnet.profiler.records import Ceilings, OpProfile, Pass
from warpnet.profiler.report import FORMATS, Report
from warpnet.profiler.session import profile

__all__ = ["FORMATS", "Ceilings", "OpProfile", "Pass", "Report", "profile"]
