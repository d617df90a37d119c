from offerd.jobs.daemon.main import main

main()
