# No figures: action=plan measures this machine.
{}
