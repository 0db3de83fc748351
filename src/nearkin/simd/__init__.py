"""The only code that knows LLVM or an instruction set."""
