from metadata_proxy.master.main import main

main()
