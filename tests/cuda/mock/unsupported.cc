// The real NVRTC and cuDNN insist that the driver has these, but can compile and plan without their work.

#define UNSUPPORTED(name) \
  extern "C" int name() { return 801; }  // CUDA_ERROR_NOT_SUPPORTED
#define IGNORED(name) \
  extern "C" int name() { return 0; }

UNSUPPORTED(cuCtxGetCurrent)
UNSUPPORTED(cuCtxGetLimit)
UNSUPPORTED(cuCtxPopCurrent)
UNSUPPORTED(cuCtxPushCurrent)
UNSUPPORTED(cuGetErrorName)
UNSUPPORTED(cuGetExportTable)
UNSUPPORTED(cuLaunchCooperativeKernel)
UNSUPPORTED(cuLaunchKernelEx)
UNSUPPORTED(cuLibraryLoadFromFile)
UNSUPPORTED(cuLinkAddData)
UNSUPPORTED(cuLinkComplete)
UNSUPPORTED(cuLinkCreate)
UNSUPPORTED(cuLinkDestroy)
UNSUPPORTED(cuOccupancyMaxPotentialClusterSize)
UNSUPPORTED(cuStreamGetCtx)
IGNORED(cuLibraryUnload)
IGNORED(cuKernelSetAttribute)
IGNORED(cuKernelGetAttribute)

extern "C" int cuLibraryLoadData(void** library) { return *library = library, 0; }
extern "C" int cuLibraryGetKernel(void** kernel) { return *kernel = kernel, 0; }
