"""The pipeline of one rig, with no socket, file or clock."""
