// How the command ends when it is told to, or has to.
#pragma once

#include <string>

namespace onnxfit::cli {

/// Makes a file that outgrows `ulimit -f` an error that can be reported, like a full disk.
void surviveFileSizeLimit();

/// Whether SIGINT, SIGTERM, SIGUSR1, SIGHUP or SIGXCPU has come. The first call starts to catch them: until training
/// asks, there is nothing to lose. A second signal, of the first three kinds, ends the process at once.
bool isAskedToStop();
/// What a shell would give for a command that the signal had killed.
int statusAfterStopping();

/// Prints an error and exits, from any thread, whatever the others are stuck in.
[[noreturn]] void exitAtOnce(const std::string& message);

}  // namespace onnxfit::cli
