"""Arm NN, through PyArmNN or its program `ExecuteNetwork`."""

from edgemeter.runtimes.runtime import Runtime

RUNTIME = Runtime(
    name="armnn",
    formats=("tflite",),
    delegates=("GpuAcc", "CpuAcc", "CpuRef"),
    default_delegate=None,
    joins_delegates=True,
    worker="edgemeter.runtimes.armnn.worker",
    package="pyarmnn",
    module="pyarmnn",
    worker_delegate="CpuAcc,CpuRef",
    worker_sets_threads=False,
    read_profile="edgemeter.runtimes.armnn.log:profile_layers",
    program="ExecuteNetwork",
    driver="edgemeter.runtimes.armnn.driver:ExecuteNetwork",
    where_to_get="Install PyArmNN there, or download one from github.com/ARM-software/armnn/releases",
)
